"""The contracts that every other package is written against. Imports nothing else of surefoot."""
