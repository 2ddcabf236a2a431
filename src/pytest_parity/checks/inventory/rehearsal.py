"""While a reference is recorded, all that the inventory would ask of it for some other port."""

from __future__ import annotations

from ...sides.recordings.scopes import off_the_record
from ..examining.pair import Pair
from .file_prints import keep_file_prints
from .files import names_to_compare
from .precision import stated_dtype, stored_dtype
from .processors import rehearse_processors
from .tokenizers import rehearse_tokenizers


def rehearse_inventory(pair: Pair) -> None:
    reference = pair.models[0]
    with off_the_record():
        _ = reference.shipment, reference.loading, reference.code
        pair.weights_read(0)
        if reference.shipment.precision:  # its config may choose that
            stated_dtype(reference)
            stored_dtype(reference)
        keep_file_prints(pair.models, names_to_compare(pair.models))
        rehearse_tokenizers(reference)
        rehearse_processors(reference)
