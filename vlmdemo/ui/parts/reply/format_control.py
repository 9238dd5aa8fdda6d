"""The control under an answer with which the user corrects the order and the scale of its boxes."""

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.box_format import ORDERS, SCALES
from vlmdemo.families.formats.numeric import NumericGrounding


def render_format_control(exchange: Exchange) -> str:
    """Return the menu of box formats, or "" for an answer that no format would change.

    Where the model's maker documents the format, the menu is folded away with the answer's other views.
    """
    grounding = exchange.grounding
    if not isinstance(grounding, NumericGrounding):
        return ""
    if not (exchange.answer.finish and exchange.grounding_result.has_coordinates):
        return ""
    origin = "the maker’s" if grounding.is_documented else "assumed"
    stated_name = str(grounding.stated_format or "")
    entries = [f'<option value="">{grounding.own_format} ({origin})</option>']
    for order, meaning in ORDERS.items():
        names = [f"{order}/{scale}" for scale in SCALES]
        options = [f"<option{' selected' if name == stated_name else ''}>{name}</option>" for name in names]
        entries.append(f'<optgroup label="{meaning.capitalize()}">{"".join(options)}</optgroup>')
    is_folded = grounding.is_documented and not grounding.stated_format
    css_class = ' class="folded"' if is_folded else ""
    return f"<label{css_class}>Box format <select data-box-format>{''.join(entries)}</select></label>"
