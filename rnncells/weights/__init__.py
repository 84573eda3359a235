"""Weights in other forms: as one flat vector, shared between a layer and cells, or as int8."""
