//go:build !unix

package handshake

import "net"

func peek(net.Conn, int, func(string) bool) (string, error) { return "", errNoPeek }

func readable(net.Conn) (ready, known bool) { return false, false }
