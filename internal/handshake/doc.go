// Package handshake takes two peers from a TCP connection to a proven RDMA link,
// or to an agreed reason for doing without one.
//
//	Dialler                          Listener
//	  | -- hello ---------------------> |
//	  | <----------- offer, or refusal  |
//	  | == rdma_cm, with the token ===> |   or a pair line, without rdma_cm
//	  | <---------------------- ready - |
//	  | == proof =====================> |
//	  | <===================== proof == |
//	  | <-- verdict --- --- verdict --> |   either may say no at any time
//
// If the dialler says no and has other rails to try, the listener sends a new token, and
// another round begins. A planner pairs and ranks the two hosts' ports, and a chooser
// spreads the connections over equal rails.
//
// Two sides on one host that both allow shared memory try that between the hello and the
// offer. If it works, the offer has only terms, and is the last line.
//
// The same exchange leads a connection that has failed over back to RDMA.
package handshake
