"""A GPU and the CPU behind one interface: streams, events and memory."""
