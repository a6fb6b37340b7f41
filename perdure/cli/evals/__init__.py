"""`perdure eval`: golden dialogues, run on throwaway agents."""
