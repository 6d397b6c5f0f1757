"""All about an Nsight Systems that autonvtx starts, for the launcher and for Ray's workers alike:
finding it, its command line, waiting for it, and naming its reports. Also what a user's own nsys
was told to do. Standard library only."""
