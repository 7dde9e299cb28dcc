"""Prints a measured figure beside those that it is compared with."""


def report(what, value, unit, **baselines):
    ratios = ", ".join(f"{value / base:.2f} x {name.replace('_', ' ')}" for name, base in baselines.items())
    print(f"{what:72}{value:9.2f} {unit:3} {ratios}", flush=True)
