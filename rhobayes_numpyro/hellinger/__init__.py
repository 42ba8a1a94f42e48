"""Hellinger distances, nets, Bayes estimators and the papers' bounds."""
