"""A solution to the program that every rank runs; its passes; its simulation."""
