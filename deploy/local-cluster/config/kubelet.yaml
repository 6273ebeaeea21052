apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: /run/flex
# However full the host's disk is, evict no pod and drop no image: it could not be pulled again.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
# The default of 10 s would hide how soon the plugin reports a change.
nodeStatusUpdateFrequency: 2s
