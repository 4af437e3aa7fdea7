// Package rig sets up the connections that the suites under test/ exercise, and
// checks afterwards that they left nothing behind.
//
// A [Rig] is a client and a server in real time, on simulated or real devices, and
// a [MessageRig] adds message connections to it. A [Medium] makes a Rig for one
// kind of link, so that one suite can run on many. A [Bubble] is a client and a
// server whose processes can be paused and killed. Its [Clock] is virtual, or real
// for the tests that must poll.
//
// [OnRails] joins a bubble's two hosts by several rails, and each [Rail] can be harmed by itself.
//
// Every rig knows whether it wants RDMA or TCP, and fails the test if either end of
// a new connection is on the other; see [Carrier].
//
// What needs no connection, such as checked data and child processes, is in
// package testbed.
package rig
