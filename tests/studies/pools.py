from workbench.studies import jobs


class InProcessPool:
    """Stands in for a sweep's workers, which take seconds to start."""

    size = 1

    def start(self, index, payload, directory):
        self._reports = [(index, report) for report in jobs.execute_job(payload, directory)]

    def poll_reports(self, seconds):
        return self._reports

    def close(self):
        pass
