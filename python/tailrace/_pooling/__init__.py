"""Models that give one vector for a text: embedders, rerankers, classifiers and reward models."""
