"""Turns memory and messages into the prompt that a model is sent."""
