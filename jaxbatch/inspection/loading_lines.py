"""Writes the lines that load what was found."""

from jaxbatch.inspection.found import Found, Report
from jaxbatch.inspection.lengths import advised, padding_in_batches
from jaxbatch.sources.lengths import aligned_fields


def loading_lines(report: Report, found: Found) -> list[str]:
    """Adds a note for whatever the lines leave to the user."""
    lines = ["import jaxbatch as jb", f"source = {found.call}"]
    if report["host_fields"] and report["fields"].keys() <= {found.label}:
        found.notes.append("Batches hold only numbers. To make some of the rest, use jb.map_rows.")
    if not report["fields"]:
        return lines
    size, remark = min(32, report["rows"]), ""
    options = f"batch_size={size}"
    if report["buckets"] and len(aligned_fields(found.source.description.lengths)) > 1:
        longest = found.longest_field()
        found.notes.append(f"The fields differ in length. The figures are for {longest!r}.")
    elif report["buckets"]:
        entry = advised(report["buckets"])
        options += f", buckets={entry['buckets']}"
        remark = f"  # {padding_in_batches(found.lengths(), entry['widths'], size):.0%} padding"
    if "mlm_targets" in report["fields"]:
        options += ", transform=jb.mlm_inputs"
    elif report["kind"] == "tokens":
        found.notes.append("No masks are stored. To train on new ones, use jb.mask_tokens.")
    elif report["kind"] == "flat":
        options += ", transform=jb.lm_inputs"
    return [*lines, f"loader = jb.Loader(source, {options}){remark}"]
