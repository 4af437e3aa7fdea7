// Package liveness tests the promise that nothing waits for ever because of a peer.
// A dead peer is noticed and a paused one is waited for, at no cost to others.
// Close delivers what was written, in bounded time, and leaves nothing behind.
package liveness
