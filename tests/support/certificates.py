"""Real certificates, from openssl."""

import ssl
import subprocess

from tests.support.tools import tool


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        self.file, self._key = self._request(name, "-addext", "keyUsage=keyCertSign")

    def issue(self, name, alternative_names="IP:127.0.0.1"):
        """The files of a certificate, and of its key."""
        extensions = ["-addext", f"subjectAltName={alternative_names}", "-addext", "basicConstraints=CA:FALSE"]
        return self._request(name, "-CA", self.file, "-CAkey", self._key, *extensions)

    def server(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue("engine"))
        return context

    def client(self, *identity):
        context = ssl.create_default_context(cafile=self.file)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def _request(self, name, *options):
        certificate, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = [tool("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-days", "2", "-out", certificate, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key
