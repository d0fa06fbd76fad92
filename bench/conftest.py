from policyport.bench.machine import this_machine


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Devices to time, such as cpu,cuda.")
    parser.addoption("--batch", default="1", help="Batch sizes to time, such as 1,256.")


def pytest_benchmark_update_json(config, benchmarks, output_json):
    """Lets a report join these rows with those that `policyport bench` took on the same machine."""
    output_json["policyport_machine"] = this_machine().model_dump()
