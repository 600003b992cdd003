"""The client side of one TLS connection, without I/O."""

import ssl

_MAX_RECORD_SIZE = 16384


class TlsSession:
    """Encrypts and decrypts in memory. Plaintext written during the handshake is sent once it completes."""

    def __init__(self, context: ssl.SSLContext, hostname: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._connection = context.wrap_bio(self._incoming, self._outgoing, server_hostname=hostname)
        self._queued_plaintext = b""
        self._is_established = False
        self.is_closed = False

    def encrypt(self, plaintext: bytes) -> bytes:
        """Return the bytes to send: `plaintext` encrypted, and any pending handshake messages."""
        if not self._is_established:
            self._queued_plaintext += plaintext
            self._advance_handshake()
        elif plaintext:
            self._connection.write(plaintext)
        return self._outgoing.read()

    def decrypt(self, ciphertext: bytes) -> bytes:
        """Return the plaintext of the records that `ciphertext` completes. Set `is_closed` on close_notify."""
        self._incoming.write(ciphertext)
        if not self._is_established:
            self._advance_handshake()
        records = []
        try:
            while self._is_established and self._incoming.pending and not self.is_closed:
                records.append(self._connection.read(_MAX_RECORD_SIZE))
                self.is_closed = not records[-1]
        except ssl.SSLWantReadError:
            pass  # an incomplete record, or a session ticket
        return b"".join(records)

    def get_alpn_protocol(self) -> str | None:
        return self._connection.selected_alpn_protocol()

    def _advance_handshake(self) -> None:
        try:
            self._connection.do_handshake()
        except ssl.SSLWantReadError:
            return
        self._is_established = True
        self._connection.write(self._queued_plaintext)
        self._queued_plaintext = b""
