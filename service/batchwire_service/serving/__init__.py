"""From a Read to its frames: streams, the producer, framing and trainers' reports."""
