"""The models that a proxy fronts, their versions, and how traffic is split among those."""
