"""What a loader reads: `Dataset`, `Mixture`, the `Source` behind each, and cursors."""
