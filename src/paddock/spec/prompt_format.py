"""The prompt format of an Aviary or RayLLM model file, which stands in for a chat template."""

from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from paddock.spec.base import Record
from paddock.spec.placeholders import MAX_TEMPLATE_CHARACTERS, check_template

_Turn = Annotated[str, AfterValidator(partial(check_template, names=("instruction",)))]
_UserTurn = Annotated[str, AfterValidator(partial(check_template, names=("instruction", "system")))]
_Plain = Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS)]


class PromptFormat(Record):
    """A template for each role. A file's single string is `user`."""

    system: _Turn = "{instruction}\n"
    user: _UserTurn = "{instruction}\n"
    assistant: _Turn = "{instruction}\n"
    trailing_assistant: _Plain = ""
    bos: _Plain = ""
    default_system_message: _Plain = ""
    system_in_user: bool = False  # the system text fills `{system}` in the first user turn
    add_system_tags_even_if_message_is_empty: bool = False
    strip_whitespace: bool = True
