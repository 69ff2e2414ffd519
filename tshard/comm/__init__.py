"""Meshes, collectives, and making ranks agree."""
