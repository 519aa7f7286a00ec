from fl_debias.protocol.startup import Measure

__all__ = ["Measure"]
