//go:build unix && !linux

package handshake

// Not every system has these, and without them a wait only takes longer.
const peerFinished, dontWait = 0, 0
