"""Raw requests through whichever client the user has, and what their answers mean."""
