"""Reads tables into Arrow, infers a schema once and stores it, and makes inputs from both."""
