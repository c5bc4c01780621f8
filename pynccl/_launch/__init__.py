"""Starting a job: finding the launcher, meeting the other ranks, and starting ranks ourselves."""
