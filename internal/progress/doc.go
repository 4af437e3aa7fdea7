// Package progress decides who polls a connection's link, and how.
//
// One goroutine at a time is the poller. A blocked caller takes that role if it is
// free, so that a message reaches it with no hand-off. A background poller takes it
// when no caller has for a while, so that credits and acknowledgements move whatever
// the application does. The [Sweeper] notices when that is so, and the [Ticker] gives
// connections the ticks that follow their traffic.
//
// The engine's lock guards a [Poller], except during [Poller.Poll], which is where
// a goroutine spins and parks.
package progress
