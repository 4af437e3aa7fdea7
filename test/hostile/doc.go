// Package hostile tests the promise that a peer which breaks the protocol harms
// only its own connection. A rogue peer, driven by hand, breaks each rule beside a
// healthy connection.
package hostile
