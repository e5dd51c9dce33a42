"""From a checkpoint to an artifact: download, quantize, measure."""
