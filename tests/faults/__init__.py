"""`make faults`: breaks real processes, hosts and disks, and checks how each study ends."""
