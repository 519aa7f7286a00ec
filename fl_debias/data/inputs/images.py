from fl_debias.data.images.decoded import UnreadableImage

__all__ = ["UnreadableImage"]
