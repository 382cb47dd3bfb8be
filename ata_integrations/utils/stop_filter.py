"""Stop-string filtering of streamed text."""

from collections.abc import Sequence


class StopFilter:
    """Emits text up to the first stop string, and buffers any suffix that could start one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._buffer = ""
        self.is_stopped = False

    def add_text(self, text: str) -> str:
        """Return the text that can no longer be part of a stop string."""
        text = self._buffer + text
        if offsets := [offset for stop in self._stop_strings if (offset := text.find(stop)) >= 0]:
            self.is_stopped, self._buffer = True, ""
            return text[: min(offsets)]
        search_start = max(0, len(text) - max(map(len, self._stop_strings), default=0))
        candidates = range(search_start, len(text))
        end = next((start for start in candidates if self._is_stop_prefix(text[start:])), len(text))
        self._buffer = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Return the buffered text, and clear the buffer."""
        text, self._buffer = self._buffer, ""
        return text

    def _is_stop_prefix(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop_strings)
