"""Everything that talks to the other ranks of a process group."""
