"""The verdict, sentence by sentence."""
