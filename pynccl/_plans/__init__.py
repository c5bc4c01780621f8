"""What a call means, and the steps that it becomes. Nothing here touches a device."""
