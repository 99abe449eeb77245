"""The passes that change a stage's steps as it is loaded, so that fewer bytes move. They need no Triton."""
