"""Agents as models, behind OpenAI's two chat APIs."""
