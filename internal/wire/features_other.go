//go:build !linux

package wire

// systemFeatures lack TailAtClose, as other kernels may drop unread bytes at a reset.
const systemFeatures Features = 0
