"""Load the servers with correct, slow and faulty clients, print the measurements, and exit 1 if a check fails."""

import click

import uvactor
from tests.soak.soak import run_soak


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(1, 86400), default=600, show_default=True)
@click.option("--seed", default=0, show_default=True, help="Seed of the clients' random choices.")
def main(seconds, seed):
    click.echo(f"Soaking the {'compiled' if uvactor.COMPILED else 'interpreted'} build for {seconds:g} s")
    checks = uvactor.run(run_soak(seconds, seed))
    click.echo("\n".join(map(str, checks)))
    raise SystemExit(0 if all(check.passed for check in checks) else 1)


main()
