"""Parts of a config.pbtxt."""

# It keeps a request in its queue for an hour, unless others fill the batch.
PATIENT_BATCHING = "dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
PATIENT = f"max_batch_size: 4 {PATIENT_BATCHING}"
PATIENT_PAIR = f"max_batch_size: 2 {PATIENT_BATCHING}"


def parameters_text(**values):
    return "\n".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        for key, value in values.items()
    )
