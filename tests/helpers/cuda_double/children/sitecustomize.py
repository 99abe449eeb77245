"""Python imports this as it starts, in each process that is started under the stand-in."""

from cuda_double.installation import install_in_a_child

install_in_a_child()
