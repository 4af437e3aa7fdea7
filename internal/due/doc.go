// Package due is how the layers of a connection ask its engine for work.
//
// A layer starts no goroutine, and leaves the connection's timer to the engine. It
// wakes a single call through [Caller], and marks all other work in the connection's
// [Set]. The engine does all that is marked before it unlocks or waits, so whoever
// calls a layer has nothing to remember.
package due
