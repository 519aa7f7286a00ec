"""A BERT-family encoder from transformers, with a new head."""

from torch import Tensor, nn

from fl_debias.base.errors import UserError
from fl_debias.data.backbones.networks import quiet_transformers
from fl_debias.models.split import SplitModel


class _Encoder(nn.Module):
    def __init__(self, body: nn.Module, padding: int) -> None:
        super().__init__()
        self.body, self.padding = body, padding

    def forward(self, tokens: Tensor) -> Tensor:
        output = self.body(input_ids=tokens, attention_mask=(tokens != self.padding).long())
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled


def transformer(name: str, classes: int, with_weights: bool) -> SplitModel:
    transformers = quiet_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if with_weights:
            body = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        else:
            body = transformers.AutoModel.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load model.pretrained={name}: {error}") from error
    extractor = nn.Sequential(_Encoder(body.float(), config.pad_token_id), nn.Dropout(0.1))
    return SplitModel(extractor, nn.Linear(config.hidden_size, classes))
