from fl_debias.data.forms.registry import recognise

__all__ = ["recognise"]
