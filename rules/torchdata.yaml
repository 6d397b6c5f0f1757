# StatefulDataLoader starts and stops its workers itself. Its `next` is torch's.
domain: torchdata
rules:
  - target: torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.__iter__
    name: data.start
    category: data
  - target: torchdata.stateful_dataloader.stateful_dataloader:_StatefulMultiProcessingDataLoaderIter._shutdown_workers
    when: {self._shutdown: false}
    name: data.stop
    category: data
