apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Its port is forwarded only to the host's loopback, and the guest is thrown away.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# The guest has no systemd, no iptables and no DNS.
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
resolvConf: ""
# Measuring what containers have written is slow here.
localStorageCapacityIsolation: false
