"""Every codec at 58,000 synthetic tokens, with today's paths and the real HTTP path."""

import servebench_lib as sb
from servebench_lib.core.findings import table_text

if __name__ == "__main__":
    paths, sweep, http = sb.wire.time_paths(), sb.wire.time_codecs([58_000], repeats=7), sb.wire.time_http(repeats=5)
    medians = http.drop(columns="run").groupby("name", as_index=False).median()
    print(*map(table_text, (paths, sb.wire.summarise(sweep), medians)), sep="\n\n")
    print(sb.wire.findings(sweep, paths=paths, http=http))
