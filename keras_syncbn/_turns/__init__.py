"""Keeps apart what the replicas of one worker leave on the layers that they share."""
