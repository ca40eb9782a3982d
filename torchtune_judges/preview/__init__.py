"""`torchtune-judges preview`: what a run would see and how its judge would answer, before it is started."""
