package rig

import (
	"fmt"
	"io"
	"net/http"
)

// ServePath answers a request with its path.
func ServePath(w http.ResponseWriter, req *http.Request) { fmt.Fprint(w, req.URL.Path) }

// BodyOf returns the body of a successful response.
func BodyOf(resp *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", resp.Status, body)
	}
	return string(body), err
}
