"""The flags of the benchmarks that draw synthetic runs."""

import argparse


def parse_with_seeds(parser: argparse.ArgumentParser, count: int, first: int) -> tuple[argparse.Namespace, range]:
    parser.add_argument("--seeds", type=int, default=count)
    parser.add_argument("--first-seed", type=int, default=first)
    args = parser.parse_args()
    return args, range(args.first_seed, args.first_seed + args.seeds)
